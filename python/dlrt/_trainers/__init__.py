"""What makes other projects' trainers save with a `CheckpointManager`, and resume exactly.

A trainer's step ends with work of its own: logging, an evaluation, its own checkpoint. dlrt saves
just before that work, with the trainer's place in its loop, and a resumed job starts by doing it.
"""
