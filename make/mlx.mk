# Apple's runtime on a CPU, the reader of what `qx convert --format mlx` writes. Only its tests put it on their path.
MLX := .cache/mlx-0.32

test-slow: $(MLX)/installed

$(MLX)/installed: | $(INSTALLED)
	$(PYTHON) -m pip install -q --upgrade --no-deps --target $(@D) mlx==0.32.5 mlx-cpu==0.32.5 mlx-lm==0.32.2
	touch $@
