"""The public data sets that `paceline data fetch` knows, with their addresses, sizes and checksums."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Download:
    """One file to download. If it is an archive, `members` are the files to extract, from any folder in it."""

    urls: tuple[str, ...]  # Each has the same bytes. They are tried in this order.
    size: int
    checksum: str  # ALGORITHM:HEX
    members: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The publisher's name for it. The publisher's address is the last."""
        return self.urls[-1].rpartition("/")[2]


@dataclass(frozen=True)
class PublicDataset:
    title: str
    page: str
    terms: str
    downloads: tuple[Download, ...]
    train: str  # What follows `paceline train`, with {} for the folder.


_FASHION = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
_FASHION_FILES = (
    ("train-images-idx3", 26_421_880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
    ("train-labels-idx1", 29_515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
    ("t10k-images-idx3", 4_422_102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
    ("t10k-labels-idx1", 5_148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
)

DATA_SETS = {
    "criteo": PublicDataset(
        "Criteo's Display Advertising Challenge",
        "https://ailab.criteo.com/ressources/",
        "Criteo's own, for non-commercial use. Read them on its page before you use the rows.",
        (
            Download(
                (  # Criteo's own address has been reported gone, so the copies come first.
                    "https://huggingface.co/datasets/Recommenders/criteo/resolve/main/dac.tar.gz",
                    "https://ndownloader.figshare.com/files/10082655",
                    "https://go.criteo.net/criteo-research-kaggle-display-advertising-challenge-dataset.tar.gz",
                ),
                4_576_820_670,
                "md5:df9b1b3766d9ff91d5ca3eb3d23bed27",
                ("train.txt", "test.txt"),
            ),
        ),
        "ctr {}/train.txt --holdout 0.1",
    ),
    "reddit": PublicDataset(
        "The Reddit graph of Hamilton, Ying and Leskovec, as DGL packs it",
        "http://snap.stanford.edu/graphsage/",
        "paceline knows of no licence for it. See its page, and cite the GraphSAGE paper.",
        (
            Download(
                ("https://data.dgl.ai/dataset/reddit.zip",),
                1_397_962_821,
                "sha256:9a16353c28f8ddd07148fc5ac9b57b818d7911ea0fbe9052d66d49fc32b372bf",
                ("reddit_data.npz", "reddit_graph.npz"),
            ),
        ),
        "graph {}",
    ),
    "ogbn-arxiv": PublicDataset(
        "The Open Graph Benchmark's arXiv citations",
        "https://ogb.stanford.edu/docs/nodeprop/#ogbn-arxiv",
        "ODC-BY: credit the Open Graph Benchmark.",
        (
            Download(
                ("https://snap.stanford.edu/ogb/data/nodeproppred/arxiv.zip",),
                83_058_288,
                "sha256:49f85c801589ecdcc52cfaca99693aaea7b8af16a9ac3f41dd85a5f3193fe276",
                (
                    *(f"raw/{name}.csv.gz" for name in ("edge", "node-feat", "node-label")),
                    *(f"split/time/{name}.csv.gz" for name in ("train", "valid", "test")),
                ),
            ),
        ),
        "graph {} --symmetric",
    ),
    "fashion-mnist": PublicDataset(
        "Zalando's Fashion-MNIST",
        "https://github.com/zalandoresearch/fashion-mnist",
        "The MIT licence.",
        tuple(
            Download((f"{_FASHION}/{name}-ubyte.gz",), size, f"sha256:{hexa}") for name, size, hexa in _FASHION_FILES
        ),
        "federated {} --model mlp --clients 100 --per-round 10",
    ),
}
