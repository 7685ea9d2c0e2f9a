"""Back-translation as MatchDG's known objects: a sentence and its round trip through German are the same thing.

    python examples/back_translation.py sentences.csv [TRANSLATOR ENCODER]    # needs transformers; downloads both

The table has `text`, `label` and `domain`. Its last domain is the test.
"""

import sys

import pandas as pd
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import fastdg
from fastdg.models import text_encoder

SENTENCES = 96  # to train on; translating takes most of the time
names = sys.argv[2:] or ["google/flan-t5-base", "sentence-transformers/all-MiniLM-L6-v2"]
tokenizer, translator = AutoTokenizer.from_pretrained(names[0]), AutoModelForSeq2SeqLM.from_pretrained(names[0])


def translated(texts, source, target):
    tokens = tokenizer([f"translate {source} to {target}: {text}" for text in texts], padding=True, return_tensors="pt")
    outputs = translator.generate(tokens["input_ids"], attention_mask=tokens["attention_mask"], max_new_tokens=32)
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)


table = pd.read_csv(sys.argv[1]).dropna()
unseen = table[table["domain"] == table["domain"].iloc[-1]]
seen = table.drop(unseen.index).query("text.str.len() < 90").sample(frac=1, random_state=0)[:SENTENCES]
again = translated(translated(seen["text"], "English", "German"), "German", "English")
print(f"{seen['text'].iloc[0]!r} came back as {again[0]!r}")

torch.manual_seed(0)
encoder, count = text_encoder(names[1]), len(seen)
train = fastdg.DomainDataset(
    [*seen["text"], *again],
    [*seen["label"]] * 2,
    domains=["as written"] * count + ["translated back"] * count,
    objects=[*range(count)] * 2,
    collate=encoder.collate,
)
model = fastdg.Classifier(encoder, torch.nn.Linear(encoder.width, len(train.classes)))
history = fastdg.fit(model, train, fastdg.MatchDG(matching="objects"), epochs=3, lr=3e-5, fit_head=True)
test = fastdg.DomainDataset(unseen["text"], unseen["label"], unseen["domain"], collate=encoder.collate)
print(f"accuracy on {unseen['domain'].iloc[0]}: {fastdg.evaluate(model, test)['accuracy']:.1%}")
