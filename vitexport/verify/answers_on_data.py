"""The whole answer on the user's images, where the model's library is at hand."""

from contextlib import ExitStack
from functools import partial

from vitexport import extras
from vitexport.bundle import AnswerCheck, Bundle
from vitexport.errors import VitexportError, warn
from vitexport.media.preprocess import preprocess
from vitexport.media.sources import read_rgb
from vitexport.tasks import task_of
from vitexport.tasks.classify import RANKED
from vitexport.tasks.prediction import Prediction
from vitexport.verify import answers
from vitexport.verify.accuracy import Accuracy
from vitexport.verify.answers import Answer, Comparison, Library
from vitexport.verify.comparing import Compared


class AnswersOnData:
    def __init__(
        self, bundle: Bundle, library: Library, made: AnswerCheck, *, keeps_proportions: bool
    ) -> None:
        self._manifest, self._library = bundle.manifest, library
        self._comparison = Comparison(bundle.manifest, made.library, made.chosen)
        self._keeps_proportions, self._stretched = keeps_proportions, 0
        self._accuracy = Accuracy(bundle.manifest)

    @classmethod
    def open(cls, bundle: Bundle, cleanup: ExitStack) -> "AnswersOnData | None":
        manifest = bundle.manifest
        # A library's transform is for one image, and says nothing of how a clip is chosen.
        if (made := manifest.answer) is None or manifest.preprocessing.frames:
            return None
        reason = "the [export] extra is not installed"
        if extras.has_exporter():
            from vitexport.models.loading import reopen

            try:
                model = reopen(manifest, cleanup, as_upstream=True)
                if model.upstream and model.upstream.name == made.library:
                    return cls(
                        bundle, Library(model, manifest), made, keeps_proportions=len(model.sizes) != 1
                    )
                reason = "it was passed from Python"
            except VitexportError as error:
                reason = error.cause.rstrip(".")
        warn(f"Only the stored photos' answers are compared: {made.library} is not at hand ({reason}).")
        return None

    def add(self, compared: Compared) -> None:
        sized, comparison = self._manifest.at(compared.input_size), self._comparison
        task, preprocessing = task_of(sized).for_scoring(), sized.preprocessing
        image = read_rgb(compared.sample.path, preprocessing)
        if (found := self._library.ask(image)) is None:
            return
        theirs, prediction = found
        self._accuracy.add(compared, prediction)
        pixels = answers.as_normalised(preprocess(image, preprocessing), preprocessing)
        decoded = task.decode(
            task.flat.split(compared.wanted), Prediction(None, [], size=compared.size), RANKED
        )
        ours = Answer.of(pixels, decoded, task)
        if self._keeps_proportions and tuple(theirs.shape) != pixels.shape:
            comparison.count(ours, theirs)
            self._stretched += 1
        else:
            again = partial(self._library.on_our_input, image, pixels)
            comparison.add(ours, theirs, again=again, name=compared.sample.path)

    def check(self, reference: str) -> AnswerCheck | None:
        if not self._comparison.samples:
            return None
        meant = f"{self._stretched} of the images are stretched to the bundle's nearest size"
        check = self._comparison.check(
            f"the bundle's steps around {reference}", is_meant=meant * bool(self._stretched)
        )
        figures = {"library_top1": self._accuracy.top1(), "library_metrics": self._accuracy.metrics()}
        return check.model_copy(update=figures)
