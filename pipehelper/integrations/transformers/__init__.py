"""Load, train and generate with Hugging Face transformers. It needs the `transformers` extra."""

from pipehelper.integrations._extras import require

require("transformers")

from pipehelper.integrations.transformers.loading import load  # noqa: E402

__all__ = ["load"]
