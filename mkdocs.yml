# Build with `make docs`. It gathers the README, docs/ and examples/ in build/manual, so that links work as they do in
# the repository.
site_name: qx
site_description: Run and fine-tune any quantized checkpoint, still packed
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
strict: true

theme:
  name: readthedocs
  highlightjs: false # it would come from another site

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # GitHub's anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., integrations]
          options:
            preload_modules: [quant_methods]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            members: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            separate_signature: true
            merge_init_into_class: true

nav:
  - README.md
  - Start:
      - docs/install.md
      - docs/choosing-a-format.md
      - docs/models.md
      - docs/troubleshooting.md
  - Tasks:
      - docs/cli.md
      - docs/tools.md
      - docs/transformers.md
      - docs/gguf.md
      - docs/images.md
      - docs/cpu-decoding.md
      - docs/fine-tuning.md
      - docs/serving.md
      - docs/quantizing.md
      - docs/mlx.md
      - docs/gpu.md
  - Reference:
      - docs/api.md
      - docs/cli-reference.md
      - docs/transformers-reference.md
      - docs/quantizing-reference.md
      - docs/formats.md
      - docs/gguf-reference.md
      - docs/tokenizers.md
      - docs/limits.md
      - docs/performance.md
  - Develop:
      - docs/contributing.md
      - docs/architecture.md
      - docs/adding-a-family.md
