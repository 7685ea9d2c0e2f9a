"""Next-token prediction on Python code, with installed packages as the domains.

python examples/next_token.py [MODEL]    # needs transformers; downloads MODEL from Hugging Face
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from nets.language import LanguageModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastdg

PACKAGES, PIECES, LENGTH = ("numpy", "scipy", "sklearn", "pandas"), 32, 48
name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)

pieces, domains = [], []
for package in PACKAGES:
    files = sorted(file for file in Path(find_spec(package).origin).parent.rglob("*.py") if file.stat().st_size > 8000)
    for file in files[:: len(files) // PIECES][:PIECES]:
        code = " ".join(file.read_text(encoding="utf-8").split())[-2000:]
        pieces.append(tokenizer(code, verbose=False)["input_ids"][-LENGTH - 1 :])
        domains.append(package)
tokens = torch.tensor(pieces)
train, test = fastdg.DomainDataset(tokens[:, :-1], tokens[:, 1:], domains, objective="tokens").split(["pandas"])

network = LanguageModel(AutoModelForCausalLM.from_pretrained(name))
model = fastdg.Classifier(network, network.head)
before = fastdg.evaluate(model, test)["accuracy"]
fastdg.fit(model, train, fastdg.VREx(), epochs=2, batch_size=6, lr=1e-4)
after = fastdg.evaluate(model, test)["accuracy"]
print(f"next tokens guessed in a package that it was not tuned on: {before:.1%} before, {after:.1%} after")
