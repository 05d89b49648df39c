from . import bounds as bounds
from .certification.checking import Check as Check, check as check
from .certification.counting import certify as certify
from .certification.exits import ExitTimes as ExitTimes, exit_times as exit_times
from .certification.shaping import confidence_region as confidence_region, recalibrate as recalibrate
from .certification.simulation import simulate as simulate
from .draws import Draws as Draws
from .errors import (
    ConfregError as ConfregError,
    LimitError as LimitError,
    ModelError as ModelError,
    NotCertifiableError as NotCertifiableError,
)
from .posterior import posterior_to_confidence as posterior_to_confidence
from .regions.design import Design as Design
from .regions.protocol import Region as Region
from .regions.questions import (
    Band as Band,
    Constraint as Constraint,
    always as always,
    eventually as eventually,
    reach_avoid as reach_avoid,
)
from .report.other_plots import plot_exits as plot_exits, plot_phase as plot_phase
from .report.region_plot import plot_region as plot_region
from .report.summaries import summary as summary
from .results.certificate import Certificate as Certificate
from .results.fitted import FittedRegion as FittedRegion
from .results.result import CertifiedRegion as CertifiedRegion, load as load
from .simulators.dynamics import from_dynamics as from_dynamics
from .simulators.function import from_function as from_function
from .simulators.model import from_pymc as from_pymc
from .simulators.paths import from_paths as from_paths
from .simulators.protocol import Simulator as Simulator
