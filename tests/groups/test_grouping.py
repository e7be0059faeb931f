import pytest

from coseg.config import resolve_config
from coseg.errors import CosegError
from coseg.groups.grouping import check_groups, form_groups, get_directory_group

DIRECTORY_BY_KEY = {f"{directory}{index}": directory for directory in "abc" for index in range(4)}


def get_links_by_group(assignments):
    return {assignment.group: assignment.links for assignment in assignments.values()}


def make_options(**overrides):
    return resolve_config({"preset": "multigroup", "groups": overrides}).groups


def get_complexity(key):
    return {"a": 20, "b": 0, "c": 10}[key[0]] + int(key[1])


def test_directory_group_is_top_level_directory():
    assert list(map(get_directory_group, ["a/b/c.jpg", "a/c.jpg", "c.jpg"])) == ["a", "a", "."]


@pytest.mark.parametrize(("easy_setting", "easy_group"), [(None, "b"), ("c", "c")])
def test_form_groups_links_easy_group_to_all_others(easy_setting, easy_group):
    assignments = form_groups(DIRECTORY_BY_KEY, get_complexity, make_options(easy=easy_setting))
    assert get_links_by_group(assignments) == {
        group: {easy_group: "sift", group: "colour"} for group in "abc"
    }


def test_form_groups_takes_sources_and_methods_from_links():
    links = [{"helper": "a", "helps": "b", "by": "colour"}, {"helper": "c", "helps": "c", "by": "sift"}]
    assignments = form_groups(DIRECTORY_BY_KEY, get_complexity, make_options(links=links))
    expected = {"a": {"a": "colour"}, "b": {"a": "colour", "b": "colour"}, "c": {"c": "sift"}}
    assert get_links_by_group(assignments) == expected


def test_form_groups_by_complexity_links_simple_to_complex():
    assignments = form_groups(DIRECTORY_BY_KEY, get_complexity, make_options(by="complexity"))
    simple_keys = {key for key, assignment in assignments.items() if assignment.group == "simple"}
    assert simple_keys == {"b0", "b1", "b2", "b3", "c0", "c1"}
    assert get_links_by_group(assignments) == {
        "simple": {"simple": "colour"},
        "complex": {"complex": "colour", "simple": "colour"},
    }


def test_form_groups_by_complexity_does_not_split_small_set():
    small_set = dict(list(DIRECTORY_BY_KEY.items())[:9])
    assignments = form_groups(small_set, get_complexity, make_options(by="complexity"))
    assert get_links_by_group(assignments) == {"all": {"all": "colour"}}


def test_check_groups_lists_valid_groups_for_unknown_group():
    with pytest.raises(CosegError, match=r"unknown group 'd'; the groups are: a, b$"):
        check_groups({"b", "a"}, 20, make_options(links=[{"helper": "a", "helps": "d"}]), [])


def test_check_groups_rejects_drop_noise_with_one_group():
    with pytest.raises(CosegError, match="needs two groups or more, but the run has 1"):
        check_groups({"a"}, 20, make_options(drop_noise=True), [])
