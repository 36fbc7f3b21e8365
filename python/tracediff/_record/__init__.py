"""The recorder: the only code that imports torch. It must never change what the job does."""
