"""Annotations that say what a setting is, as in `adapter: Annotated[Text, Mark.RUN]`.

`fields.py` reads them. A subclass that declares a field again keeps its base's annotations.
"""

from enum import Enum, IntEnum, auto


class Mark(Enum):
    # These describe the annotated value itself.
    RUN = auto()  # a model or an adapter: a folder, a URI, a hub id, a run or a pipeline's stage
    TEMPLATE = auto()  # a chat template's file, or a model that has one
    DATA = auto()  # a data set's file, glob, folder or hub id
    CODE = auto()  # `file.py:name` or `package.module:name`
    COMMAND = auto()  # a command, which may name the user's files; or an MCP server's URL
    SHORT_FOR_PATH = auto()  # a string here stands for `{path: ...}`
    VERBATIM = auto()  # an override is taken as typed, so "summarize: {article}" is no mapping
    SECRET_IN_COMMAND = auto()  # any word of it may be a secret

    # These also cover all the settings under the annotated one.
    UNRECORDED = auto()  # it changes only where or how fast a run goes, or it has a fingerprint
    SAME_IN_ALL_TRIALS = auto()  # a sweep cannot search it
    CREDENTIAL = auto()  # it is a secret whatever it holds, and it may change freely
    SECRET_BY_NAME = auto()  # the user chooses the keys, and one such as `token` holds a secret
    SECRET_IN_TEXT = auto()  # a part of it may be a secret, such as a URL's login


class Effect(IntEnum):
    """What an input affects, and so what it takes to resume with another value of it.

    A setting without one has that of its section, or else `TRAINING`.
    """

    NOTHING = 0
    EVALUATION = 1  # it may change freely
    CODE = 2  # it may be mended while steps are left
    TRAINING = 3  # it needs `train.resume=force`
    TENSORS = 4  # the checkpoint would not fit the run, even by force
