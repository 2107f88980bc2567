"""A linear layer and its softmax loss, whose logits are often the largest tensor of a step.

unbuilt_logits  where nothing else reads them, joins the two into `op`
built_logits    where they are returned, makes them the only tensor of their size
cpu             the routine for `op`
gpu             what takes the place of `op` there
"""
