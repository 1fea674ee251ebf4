"""The base of what a model file holds about tables."""

import pydantic


class Stored(pydantic.BaseModel):
    """A part of a model file."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
