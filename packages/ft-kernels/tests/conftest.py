import pytest

from ft_kernels.cpu import library


@pytest.fixture
def fresh_library():
    """The test's first kernel chooses and loads the library anew, and so does the first one after it."""

    def forget():
        library.library.cache_clear()
        library.instruction_set.cache_clear()

    forget()
    yield
    forget()
