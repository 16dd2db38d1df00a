"""Records torch operations on fixed shapes once, and replays them in C++ without Python in between.

`tracing` watches the operations run, `lowering` turns each into `steps`, `passes` merges and drops some, and `program`
hands the rest to the interpreter in src/interpreter.h.
"""
