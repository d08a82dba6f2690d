#pragma once

// Under `torchrun --nnodes=MIN:MAX`, a node's agent starts its ranks again after they have stopped.
// On a node that is about to end, it must go instead, so that the others go on without it.
namespace dlrt::elastic_agent {

/// Refuses such an agent if it could not go on without a node, or take one in.
void require_resizable();

/// This node itself has had a notice.
void noticed();
/// Ends the agent if it has. Call it once the last checkpoint is safe.
void leave_if_noticed();

}  // namespace dlrt::elastic_agent
