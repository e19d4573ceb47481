"""`python -m ds_pipeline_data.doctor DIR`: whether a cluster can train, save and resume exactly, and if not, why.

What is checked may hang or crash, so each rank is two processes. The one that the launcher started never touches a
device, a process group or the folder: it talks to the other ranks over a plain TCP store, and keeps the time. Its
*worker* does the checks, and is replaced if it gets stuck.

- `main`: the command. `examination`: the checks in their order. `report`: what is printed.
- `roll_call`: the ranks that came. `worker`: the second process. `job`: running something on every rank's worker.
- `versions`, `folder`, `devices`, `links`, `timeouts`, `training`, `transfers`: the checks.
- `tiny_model`: the model and data that they train.
"""
