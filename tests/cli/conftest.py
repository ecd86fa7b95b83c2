from tests.support.commands import strida

__all__ = ["strida"]
