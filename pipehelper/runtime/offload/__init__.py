"""`offload=True`: a device holds the weights of the stage at work and of the next, and the host all others.

    upload    |  weights 1  |  weights 2  |            ...  | weights 1, inputs 1 |
    compute   |  forward 0  |  forward 1  | forward 2  ...  |     backward 2      |  backward 1  |
    download                |  inputs 0   |  inputs 1  ...                        |  gradients 2 |

The user's parameters never leave the host. Start at `streamer.py`.
"""
