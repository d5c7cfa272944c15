"""An eval's settings. Each is a flag of `runlane eval` and a `RUNLANE_EVAL_*` variable."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict


class EvalSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="RUNLANE_EVAL_", env_ignore_empty=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    trials: Annotated[int, Field(ge=1, le=1000)] = 1
    """Runs of each scenario."""
    threshold: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of its trials that each scenario must pass, from 0 to 1."""
    concurrency: PositiveInt = 8
    """Trials at a time, and so the most model calls at a time."""
    timeout: PositiveFloat = 300.0
    """Seconds after which a trial is cancelled, and fails."""
