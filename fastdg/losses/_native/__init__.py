"""The losses on the CPU passes of the extension, in csrc/cpu/."""
