"""Reading an engine's state by parameter name, straight from DeepSpeed's files, whatever layout saved them.

Each part is a *plan*: making one checks everything and changes nothing, and applying it loads. A rank reads only what
its own layers need. "Live" means of the running job, as against "saved".

- `plan`: the whole of one rank's engine. Start here.
- `stages`: which saved stage had a layer or a tensor.
- `weights`, `optimizer`, `scheduler`, `rates`, `client_state`: the parts.
- `groups`, `overlaps`: matching the live optimizer's parameter groups and slots to the saved ones.
- `shared_state`: what an optimizer keeps for all its parameters together.
- `deepspeed_files`: what is where inside DeepSpeed's files.
- `tied_copies`: how far apart the stages' copies of a tied weight are.
"""
