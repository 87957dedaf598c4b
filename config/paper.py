"""The paper's method. It stacks on any other preset, model or data, and sets no size, learning rate or steps.

[paper] is what summaries of the paper say, and [script] what only the authors' training script does.
docs/method.md says how sure each is, and what of the script is not taken over.
"""

bicc = True  # [paper]
bicc_form = "paper"  # [paper] the denominator has no context
context_place = "after_question"  # [paper] x = [q; O∓]
context_share = 0.4  # [paper]
rcc = True  # [paper]
rcc_delta = "sum"  # [paper] as its formula reads; docs/results.md shows how often it turns an advantage's sign
rcc_against = "ref"  # [paper]
rcc_cov = "group"  # [paper] most likely, since notes on it give the cost as O(G) for each question
minibatches = 2  # [script]
dual_clip = 10  # [script]
dual_clip_always = True  # [script] in every arm
weight_decay = 0.1  # [script]
