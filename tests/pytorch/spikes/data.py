"""What the jobs learn from: each task gives inputs, targets and the size of a prediction."""

import re
from pydoc_data.topics import topics

import torch

VOCABULARY, LENGTH, FEATURES = 40, 12, 10
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


def grammar(count):
    """Each token has a usual successor and a rarer one."""
    successors = torch.stack([torch.randperm(VOCABULARY) for _ in range(2)])
    rare = (torch.rand(count, LENGTH) < 0.2 * torch.rand(()) ** 2).long()
    tokens = torch.randint(VOCABULARY, (count, LENGTH + 1))
    for i in range(LENGTH):
        tokens[:, i + 1] = successors[rare[:, i], tokens[:, i]]
    return tokens[:, :-1], tokens[:, 1:], VOCABULARY


def text(count):
    """Python's manual, letter by letter. The last few tokens never occur."""
    letters = re.sub("[^a-z.,]+", " ", "".join(topics.values())[:100_000].lower())
    stream = torch.tensor(list(letters.encode())).unique(return_inverse=True)[1]
    tokens = stream.unfold(0, LENGTH + 1, 1)[torch.randint(len(stream) - LENGTH, (count,))]
    return tokens[:, :-1], tokens[:, 1:], VOCABULARY


def tagging(count):
    """Most words belong to their sentence's topic, so attention must average over them."""
    kinds = 5
    topic = torch.randint(kinds, (count, 1)).expand(-1, LENGTH)
    own = topic + kinds * torch.randint(VOCABULARY // kinds, topic.shape)
    stray = torch.rand(topic.shape) < 0.35
    return torch.where(stray, torch.randint(VOCABULARY, topic.shape), own), topic, kinds


def classes(count):
    """Each class has several clusters, so no linear rule will do."""
    kinds = 6
    centres = torch.randn(4 * kinds, FEATURES)
    cluster = torch.randint(len(centres), (count,))
    spread = 0.25 + 0.4 * torch.rand(())
    return centres[cluster] + spread * torch.randn(count, FEATURES), cluster % kinds, kinds


def regression(count):
    inputs = torch.randn(count, FEATURES)
    hidden = (inputs @ torch.randn(FEATURES, 8) / 2).tanh()
    return inputs, hidden @ torch.randn(8, 3) / 2 + 0.1 * torch.randn(count, 3), 3


def pretrained(count):
    """From which chapter of Python's manual is a passage?"""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    chapters = ("formatstrings", "debugger", "specialnames", "string-methods")
    label = torch.randint(len(chapters), (count,))
    tokens = torch.full((count, LENGTH + 2), tokenizer.cls_token_id)
    tokens[:, -1] = tokenizer.sep_token_id
    for number, chapter in enumerate(chapters):
        words = " ".join(re.findall(r"[A-Za-z]+[.,]?", topics[chapter]))
        stream = torch.tensor(tokenizer(words, add_special_tokens=False, verbose=False).input_ids)
        starts = torch.randint(len(stream) - LENGTH, (count,))[label == number]
        tokens[label == number, 1:-1] = stream.unfold(0, LENGTH, 1)[starts]
    return tokens, label, len(chapters)


TASKS = {f.__name__: f for f in (grammar, text, tagging, classes, regression, pretrained)}


class Data:
    """The same on every rank. A batch is the global one."""

    def __init__(self, job):
        grows_at = job.batch_grows_at or job.steps
        sizes = [job.batch * (1 if step < grows_at else 2) for step in range(job.steps)]
        needed = sum(sizes)
        count = needed // (job.epochs or 1) + 1
        self._inputs, self._targets, self.outputs = TASKS[job.task](count + job.batch)
        order = torch.cat([torch.randperm(count) for _ in range(job.epochs or 1)])
        self._batches = order[:needed].split(sizes)
        self.held_out = self._inputs[count:], self._targets[count:]

    def batch(self, step):
        return self._inputs[self._batches[step]], self._targets[self._batches[step]]
