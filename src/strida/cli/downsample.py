"""`strida downsample`: shrink an image by whole factors."""

from typing import Annotated

from strida.cli import layouts, results, sources, values
from strida.cli.progress import show_tasks
from strida.volumes import drafts, resampling, shrinking
from strida.volumes.drafts import Destination
from strida.volumes.factors import by_axis
from strida.volumes.formats import inputs
from strida.volumes.levels import OWN
from strida.volumes.streaming import workers

EXAMPLES = """Examples:

strida downsample heights.tif -o half.tif --factors 2

strida downsample stack.ome.tif -o small.ome.zarr --factors z=1,y=4,x=4

strida downsample cells.h5/labels -o cells.nii.gz --factors 2 --method mode --layout ZYX"""


def downsample(
    source: values.Source,
    output: values.Output,
    factors: Annotated[object, values.FACTORS] = "2",
    method: values.MethodOption = None,
    layout: values.Layout = None,
    nodata: values.Nodata = OWN,
    scheduler: values.Scheduler = None,
) -> None:
    """Shrink an image or a volume by whole factors, and keep its calibration."""
    destination = Destination.of(output)
    with inputs.reading(source, destination.folder) as opened, workers(scheduler) as executor:
        image = layouts.for_shrinking(opened, layout)
        destination = sources.with_labels(destination, image, source)
        asked = method.reducer if method else None
        image, reducer, before = sources.prepared(image, nodata, asked, destination)
        each = by_axis(factors, image.description)  # type: ignore[arg-type]
        # An axis of one element cannot shrink, so its spacing must not grow.
        each = tuple(f if size > 1 else 1 for f, size in zip(each, image.shape, strict=True))
        job = resampling.downsampling_job(image.spec, image.description, reducer, each)
        result = resampling.of_result(image.description, job, reducer)
        result = shrinking.for_output(image, result, destination)
        runner = shrinking.Runner(executor, show_tasks)
        with drafts.drafting([destination], [(job.results[0], result)]) as (draft,):
            tally = runner.fill(job, image, draft.sink, "Downsampling")
            if destination.labels:
                shrinking.write_labels(image, draft, each, runner)
            image.close()
            image.check_unchanged()
            drafts.publish([destination], [draft], [tally], source)
    results.report(destination, draft, result.layout, before)
