"""DeepSpeed. Only its wrapper is known."""

from .._interface import Framework

FRAMEWORK = Framework(packages=("deepspeed",), wrappers=("DeepSpeedEngine.module",))
