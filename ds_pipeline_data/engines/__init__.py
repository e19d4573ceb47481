"""Everything that we ask of an engine, behind a typed protocol. Nothing else in the core touches DeepSpeed's engine.

- `protocol`: what the rest of the package may ask. Start here.
- `records`: the values that cross that protocol.
- `adapter`, `model`, `optimizer`: the protocol, implemented over DeepSpeed's pipeline engine.
- `teams`: the links between the ranks, kept for each engine.
- `activity`: how far the engine is in a step, for the watch.
- `timeouts`: making its transfers on gloo keep to a changed timeout, and say why they fail.
- `mending`: correcting the configurations that DeepSpeed trains wrongly, with `ties` and `fp16`.
- `refusals`: the engines whose first step would hang.
- `saving`: DeepSpeed's save, with its writes in our hands.
- `failed_step`: clearing what a step that raised has left in the engine.
- `accelerator`: streams and random generators.
- `upstream`: every use of the engine's private names.
"""
