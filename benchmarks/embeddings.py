"""Embeddings on Banking77: memory at two batch sizes, and retrieval against sentence-transformers' trainer.

A pair is two questions of one intent. Retrieval is how often a test question's nearest training question
has its intent. It needs `pip install sentence-transformers`. Exits 1 if a target is missed.
"""

import argparse
import csv
import random
import sys
import tempfile
from pathlib import Path

import datasets
import sentence_transformers as st
from interface_cases import same_intent_pairs
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from workloads import DATA

import abreast

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LEARNING_RATE = 32, 1e-4


def questions(split: str) -> list[dict]:
    with (DATA / "banking77" / f"{split}.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return random.Random(0).sample(rows, len(rows))


def retrieval(model: st.SentenceTransformer, corpus: list[dict], queries: list[dict]) -> float:
    known, asked = (
        model.encode([row["text"] for row in rows], normalize_embeddings=True) for rows in (corpus, queries)
    )
    nearest = (asked @ known.T).argmax(1)
    return sum(corpus[at]["label"] == row["label"] for at, row in zip(nearest, queries, strict=True)) / len(
        queries
    )


def trained_by_peer(pairs: list[dict], folder: Path) -> st.SentenceTransformer:
    model = st.SentenceTransformer(MODEL)
    arguments = st.SentenceTransformerTrainingArguments(
        str(folder),
        per_device_train_batch_size=BATCH,
        learning_rate=LEARNING_RATE,
        num_train_epochs=1,
        save_strategy="no",
    )
    loss = MultipleNegativesRankingLoss(model)
    st.SentenceTransformerTrainer(model, arguments, datasets.Dataset.from_list(pairs), loss=loss).train()
    return model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--queries", type=int, default=3080)
    given = parser.parse_args()
    train, test = questions("train"), questions("test")[: given.queries]
    pairs, corpus = same_intent_pairs(train), train[:770]
    common = {
        "model": MODEL,
        "precision": "fp32",
        "save_strategy": "no",
        "learning_rate": LEARNING_RATE,
        "devices": 1,
    }
    with tempfile.TemporaryDirectory() as scratch:
        root, some = Path(scratch), pairs[: given.steps * BATCH]
        peaks = [
            abreast.train(
                common, train_file=pairs[:1024], batch_size=size, max_steps=steps, output_dir=root / str(size)
            )["peak_memory_bytes"]
            for size, steps in ((64, 2), (1024, 1))
        ]
        abreast.train(common, train_file=some, batch_size=BATCH, num_train_epochs=1, output_dir=root / "ours")
        models = [
            st.SentenceTransformer(MODEL),
            st.SentenceTransformer(str(root / "ours")),
            trained_by_peer(some, root),
        ]
        before, ours, theirs = (retrieval(model, corpus, test) for model in models)
    print(f"A batch of 1,024 takes {peaks[1] / peaks[0]:.2f} times the memory of one of 64.")
    print(
        f"Retrieval: {before:.1%} before, {ours:.1%} with abreast, {theirs:.1%} with sentence-transformers."
    )
    return int(peaks[1] > 1.2 * peaks[0] or ours < theirs - 0.01)  # the two draw other batches


if __name__ == "__main__":
    sys.exit(main())
