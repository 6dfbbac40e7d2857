"""Three labels in one model, and retrieval, on MovieLens ratings: `movies.py FOLDER`, with train and test.parquet."""

import statistics
import sys
import tempfile

import pandas as pd

import paceline

TOP = 50
LABELS = {"label": "liked,loved,rating", "task": "binary,binary,regression"}
TOWERS = {"query": "user_id,history", "item": "movie_id,genres,year"}
HISTORY = {"sequence": "history:movie_id"}


def recall(model, train, test):
    """The mean over users of recall in the top 50, less their training movies. A user's first test row is the query."""
    seen, wanted = (rows.groupby("user_id")["movie_id"].agg(set) for rows in (train, test))
    lists = model.predict_table(test.groupby("user_id").head(1), top=TOP + max(map(len, seen)), keep=["user_id"])
    return statistics.mean(
        len(wanted[user] & {*items[~items.isin(seen[user])][:TOP]}) / len(wanted[user])
        for user, items in lists.to_pandas().groupby("user_id")["item"]
    )


def main():
    train, test = (pd.read_parquet(f"{sys.argv[1]}/{split}.parquet") for split in ("train", "test"))
    for job, more in [("linear", {}), ("ctr", {}), ("ctr", {"model": "mmoe"}), ("ctr", {"model": "din"} | HISTORY)]:
        with tempfile.TemporaryDirectory() as out:
            found = paceline.train(job, train, test=test, out=out, quiet=True, **LABELS, **more)["test"]["labels"]
        figures = found["liked"]["auc"], found["loved"]["auc"], found["rating"]["rmse"]
        print(job, more, "liked AUC {:.4f}, loved AUC {:.4f}, rating RMSE {:.4f}".format(*figures), flush=True)
    for more in ({}, HISTORY):
        with tempfile.TemporaryDirectory() as out:
            paceline.train("retrieval", train, out=out, quiet=True, **TOWERS, **more)
            print("retrieval", more, f"recall {recall(paceline.load(out), train, test):.3f}", flush=True)


if __name__ == "__main__":
    main()
