"""Python imports this as it starts, since `python -m dualadam run` puts its folder on PYTHONPATH.

That variable reaches every process that the script starts, so torchrun's workers are lazy too.
"""

import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]

_is_first = os.environ.pop("DUALADAM_FIRST", None)  # whether this is the script's own process

# A script may also start another installation of Python, which has other packages.
if os.environ.get("DUALADAM_RUN") == sys.prefix:
    # By its path, since it may be a checkout that is not installed.
    _file = os.path.join(os.path.dirname(_FOLDER), "__init__.py")
    _spec = importlib.util.spec_from_file_location("dualadam", _file)
    assert _spec and _spec.loader  # noqa: PT018
    _package = sys.modules["dualadam"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(_package)
    if "DUALADAM_TRIAL" in os.environ:
        importlib.import_module("dualadam.trial.start").start()
    from dualadam import installation, switch

    if not switch.is_off():
        installation.install_in_child()
        if _is_first:
            installation.install()

# This file has taken the place of any other of its name, which gets its turn now.
_own = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _own
