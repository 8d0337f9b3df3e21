"""The command that trains a model."""

import time
from argparse import Namespace

from riemopt.embedding import Edges, PoincareEmbedding, read_edges, wordnet_mammals
from riemopt.embedding._diagnosis import LOW_MAP, diagnose
from riemopt.embedding._fitting import Checkpoint
from riemopt.embedding._graph.shape import is_mostly_cycles
from riemopt.embedding._messages import counted
from riemopt.embedding._output.model_file import load_snapshot
from riemopt.embedding._readers.files import read_distances
from riemopt.embedding._scores import thread_count
from riemopt.embedding._settings import checked_settings

from ._shared import Outcome, check_output, given, note, reading_options, report_edges, scores_text

# Scoring every node takes time in the square of their number, so `embed` stops at this many pairs.
_MOST_PAIRS_SCORED = 10**10


def embed(arguments: Namespace) -> Outcome:
    check_output(arguments.output, arguments.edges)
    resumed = Checkpoint(arguments.output).latest() if arguments.resume else None
    model = PoincareEmbedding._of(load_snapshot(resumed)) if resumed else PoincareEmbedding(seed=0)
    model.set_params(**given(arguments, *model.get_params()), progress=not arguments.quiet)
    checked_settings(model.get_params())
    if arguments.distances:
        return _embed_distances(arguments, model)
    options = reading_options(arguments)
    options["check"] = arguments.check is not False and not model.undirected
    edges = wordnet_mammals() if arguments.demo else read_edges(arguments.edges, **options)
    report_edges(arguments, edges, arguments.edges or "WordNet's mammals")
    held_out = None
    if arguments.hold_out:
        if is_mostly_cycles(edges.matrix):
            raise ValueError("--hold-out needs a hierarchy, and these edges are undirected or lie on cycles")
        whole = edges if arguments.closure is False else edges.closure(model.max_edges)
        edges, held_out = whole.split(arguments.hold_out, seed=model.seed)
        model.set_params(closure=False)
        note(arguments, f"  training on {counted(len(edges), 'edge')}, and holding out {len(held_out):,}")
    if resumed:
        note(arguments, f"Resuming after epoch {len(model.loss_curve_)} of {model.epochs_}")
    elif arguments.resume:
        note(arguments, f"There is no {arguments.output} to resume from, so this starts at the beginning")
    return _embed_edges(arguments, model, edges, held_out)


def _embed_edges(
    arguments: Namespace, model: PoincareEmbedding, edges: Edges, held_out: Edges | None
) -> Outcome:
    start = time.perf_counter()
    model.fit(edges, checkpoint=arguments.output, resume=arguments.resume)
    result, text = _written(arguments, model, time.perf_counter() - start, "epoch")
    if held_out is not None:
        model.fit_threshold(held_out).save(arguments.output)
        result["is_a_f1"] = model.threshold().f1
        text += f"\nis-a has F1 {model.threshold().f1:.4f} on the held-out edges"
    scores = model.evaluate(sample=_MOST_PAIRS_SCORED // len(edges.names))
    result |= {"edges": len(edges), "map": scores.map, "mean_rank": scores.mean_rank}
    result |= {"scored_nodes": scores.nodes, "scored_edges": scores.edges, "notes": edges.notes}
    result["advice"] = []
    if scores.map < LOW_MAP:
        note(arguments, f"MAP is {scores.map:.4f}; looking for the cause")
        result["advice"] = diagnose(model._snapshot(), scores.map, thread_count(model.threads))
    return result, "\n".join([text, scores_text(scores), *result["advice"]])


def _embed_distances(arguments: Namespace, model: PoincareEmbedding) -> Outcome:
    distances, names = read_distances(arguments.edges, **reading_options(arguments))
    if isinstance(distances, Edges):
        report_edges(arguments, distances, arguments.edges)
    else:
        note(arguments, f"Read a matrix of the distances between {counted(len(distances), 'node')}")
    start = time.perf_counter()
    model.fit_distances(distances, names=names).save(arguments.output)
    result, text = _written(arguments, model, time.perf_counter() - start, "step")
    fit, summary = distortion_of(model)
    return result | fit, f"{text}\n{summary}"


def distortion_of(model: PoincareEmbedding) -> Outcome:
    text = f"Mean relative distortion {model.distortion_:.4f}, with distances scaled by {model.scale_:.6g}"
    return {"distortion": model.distortion_, "scale": model.scale_}, text


def _written(arguments: Namespace, model: PoincareEmbedding, seconds: float, unit: str) -> Outcome:
    size = len(model.names_)
    result = {"model": arguments.output, "nodes": size, "dim": model.dim, "epochs": model.epochs_}
    result |= {"seconds": seconds, "loss": model.loss_curve_[-1]}
    summary = f"{counted(size, 'node')} in {model.dim} dimensions, {counted(model.epochs_, unit)}"
    return result, f"Wrote {arguments.output}: {summary}, {seconds:.1f} s"
