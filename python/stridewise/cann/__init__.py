"""The operators under the names and arguments that CANN and operators-rs give them."""

from stridewise.cann._classification import *  # noqa: F403
from stridewise.cann._convolution import *  # noqa: F403
from stridewise.cann._indexing import *  # noqa: F403
from stridewise.cann._norms import *  # noqa: F403
from stridewise.cann._optimizers import *  # noqa: F403
from stridewise.cann._quantization import *  # noqa: F403
from stridewise.cann._reductions import *  # noqa: F403
from stridewise.cann._serving import *  # noqa: F403
