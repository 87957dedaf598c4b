"""The paper's method. It stacks on any other preset, model or data, and sets no size, learning rate or steps.

[paper] is what summaries of the paper say, and [script] what only the authors' training script does.
The script also samples at temperature 0.2 and top-p 0.7, which would bias the ratio, so that is not taken over.
Nor are its adv_estimator=remax and its overlong buffer: docs/paper.md lists the differences.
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
