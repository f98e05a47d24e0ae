import contextlib
import faulthandler
import os

import numpy as np
import pytest

from histoaudit.core.errors import InputError
from tests.support.hostile_files import PARSERS, PAST_A_LIMIT, damaged, parse

ROUNDS, SEED = int(os.environ.get("FUZZ_ROUNDS", 150)), int(os.environ.get("FUZZ_SEED", 0))
HANG_S = 120


@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_file_is_read_or_refused_by_name(name, tmp_path):
    sound, rng, refused = PARSERS[name][1], np.random.default_rng(SEED), 0
    parse(name, sound, tmp_path)
    with contextlib.ExitStack() as stack:
        stack.callback(faulthandler.cancel_dump_traceback_later)
        for _ in range(ROUNDS):
            faulthandler.dump_traceback_later(HANG_S, exit=True)
            try:
                parse(name, damaged(sound, rng), tmp_path)  # a failure leaves its file in tmp_path
            except InputError as error:
                refused += 1
                if name not in str(error):
                    raise
    assert refused


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_with_the_limit(case, tmp_path):
    name, make, cause = PAST_A_LIMIT[case]
    with pytest.raises(InputError, match=cause):
        parse(name, make(), tmp_path)
    (tmp_path / name).unlink()
