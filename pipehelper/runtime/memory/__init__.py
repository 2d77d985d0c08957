"""Where each tensor is: links between devices, and the copies of activations, weights and gradients."""
