"""Painting in this process, on any layout."""

import json

from imgx.parallel.bands import Bands
from imgx.parallel.team import Team
from imgx.render.painter import Painter, context_policy
from imgx.render.wire import Request

from .threads import on_mesh


def request(prompt="a red circle on a white background", scene=None, **settings):
    usual = {"seed": 1, "width": 256, "height": 256, "steps": 10, "guidance": 5.0, "sampler": "euler"}
    return Request(prompt, scene=json.dumps(scene) if scene else "", **usual | settings)


def paint(pipe, model, batches, patches=1, branches=1, context="sync", warmup=4, prepare=lambda painter: None):
    """The images of each batch in turn, as one list. `context` is a name or a `Policy`."""
    policy = context_policy(context, warmup) if isinstance(context, str) else context

    def work(own, mesh):
        painter = Painter(own, model, mesh, policy)
        prepare(painter)
        return [painter.develop(pixels) for batch in batches for pixels, _ in painter.paint(batch)]

    return on_mesh(work, pipe, patches, branches)[0]


def isolate(painter):
    """The baseline in which bands ignore each other: each attends to itself alone, and sees nothing over its edges."""
    context, predict = painter.context, painter.adapter.predict

    def alone(band, *args):
        bands, patches = context.bands, context.mesh.patches
        rows = bands.rows(patches.rank)
        context.bands, context.mesh.patches = Bands((0, len(rows)), bands.width), Team()
        try:
            return predict(band, *args)
        finally:
            context.bands, context.mesh.patches = bands, patches

    painter.adapter.predict = alone
