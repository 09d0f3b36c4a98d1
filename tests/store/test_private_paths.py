"""The keys that stand for folders in a saved run."""

from pyro_vbc.store.private_paths import hidden, restored


def test_a_key_is_of_use_only_to_the_user_who_made_it(tmp_path, monkeypatch):
    saved = {"training": {"origin": {"data": str(tmp_path / "project" / "rows.csv")}}}
    monkeypatch.setenv("PYRO_VBC_DATA", str(tmp_path / "first"))
    shipped = hidden(saved)
    assert hidden(saved) == shipped != saved
    assert restored(shipped) == saved

    monkeypatch.setenv("PYRO_VBC_DATA", str(tmp_path / "second"))
    assert hidden(saved) != shipped  # so a guess at the folder cannot be confirmed
    assert restored(shipped) == shipped
