"""Embeds sentences with MiniLM, and ranks them by their likeness to the first. Needs the extra `models`.

python examples/rank_sentences.py [--target c] ["A query" "A sentence" ...]
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import kernelgen as kg

REPOSITORY, LONGEST = "Xenova/all-MiniLM-L6-v2", 256
SAMPLE = [
    "How can I make my program run faster?",
    "Knead the dough for ten minutes, and leave it to rise.",
    "The train to the coast leaves at half past nine.",
    "Profile the code, and optimise the loops that take the most time.",
    "She won the race with a sprint on the last lap.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sentences", nargs="*", default=SAMPLE)
parser.add_argument("--target", default="opencl")
options = parser.parse_args()
query, *candidates = options.sentences
if not candidates:
    parser.error("give a query and at least one sentence")

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()

# The batch and the length stay symbolic, so this one build serves every call below.
mod, params = kg.graph.from_onnx(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
library = kg.graph.build(mod, options.target, params=params)
model = kg.graph.GraphModule(library["default"](kg.device(options.target)))


def embed(sentences: list[str]) -> np.ndarray:
    """The mean of each sentence's tokens, at unit length."""
    encoded = tokenizer.encode_batch(sentences, padding=Padding(), truncation=Truncation(LONGEST))
    ids, mask = np.array([one.ids for one in encoded]), np.array([one.attention_mask for one in encoded])
    model.run(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    sums = np.einsum("btf,bt->bf", model.get_output(0).numpy(), mask)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


likeness = embed(candidates) @ embed([query])[0]
print(query)
for position in np.argsort(-likeness):
    print(f"{likeness[position]:6.3f}  {candidates[position]}")
