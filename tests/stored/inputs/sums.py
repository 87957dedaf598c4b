"""Two rewards for a sum. Neither returns a verdict, so the run must be told which one checks the answer."""


def accuracy(response, problem):
    return float(f"{{{problem.answer}}}" in response)


def boxed(response, problem):
    return float("boxed" in response)
