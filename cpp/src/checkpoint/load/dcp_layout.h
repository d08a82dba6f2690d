#pragma once

#include "dlrt/checkpoint.h"
#include "support/optimizer_tree.h"

namespace dlrt {

// torch.distributed.checkpoint loses some of a tree's structure, which only the live tree can tell.

/// It makes every key a string, and every mapping a dict. This gives back, for example, the Counter
/// of steps that is a MultiStepLR's milestones.
Value with_dcp_keys_undone(const Value& saved, const Value& live);

/// Torch's form of an optimizer that was saved with `flatten_optimizer_state_dict`, whose keys are
/// `state.<parameter>.<name>` and `param_groups.<parameter>.<option>`. Any other tree is returned.
Value with_optimizer_nested(const Value& saved, const OptimizerTree& live, const RenameKey& rename);

}  // namespace dlrt
