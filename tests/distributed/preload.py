"""Run once by the server that the ranks are forked from, so that each need not import all this."""

import gc
import os

import torch
import torch.distributed.checkpoint
import torch.distributed.pipelining
import torch.distributed.run

from pipehelper.calls.training import default_loss
from pipehelper.integrations.distributed.capture import capture
from tests.distributed import models

torch.set_num_threads(1)
# A fork discards torch's thread pool. Autograd's threads, starting together, would race to make the next one.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
capture(models.build("gpt2"), models.padded(), default_loss, torch.device("cpu"))  # for its late imports
gc.freeze()
