"""What Inductor's pieces of a graph save for backward. See Note [Scopes and torch.compile]."""

from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

_TAG = "partitioner_tag"


class _SaveResults(CustomGraphPass):
    """Keeps in backward what backward computes from a piece's results alone, such as the mask of a last ReLU.

    The partitioner would compute that in forward and save it, since it is smaller than the result. It doesn't know
    that the result is held anyway, for the next piece.
    """

    def __call__(self, joint: fx.Graph) -> None:
        results = {node for node in joint.output_node().all_input_nodes if node.meta.get(_TAG) == "is_forward"}
        for result in results:
            for reader in result.users:
                if reader.meta.get(_TAG) == "is_backward" and results.issuperset(reader.all_input_nodes):
                    reader.meta[_TAG] = "must_be_in_backward"

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def options_to_save_results() -> dict[str, CustomGraphPass]:
    """The program's own pass takes precedence."""
    return {} if config.joint_custom_post_pass else {"joint_custom_post_pass": _SaveResults()}
