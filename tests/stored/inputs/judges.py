"""Rewards that take (response, problem), although one is a module and the other has a parameter named as in TRL."""

import torch


class Judge(torch.nn.Module):
    def forward(self, response, problem):
        return float("2" in response)


judge = Judge()


def plural(completions, problem):
    return float("2" in completions)
