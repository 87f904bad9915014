// Chooses and launches the gated-delta kernels. Knows nothing of torch.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "arch/arch.h"
#include "arch/scratch.h"
#include "gated_delta/params.h"

namespace longtail::gated_delta {

// The most that a grid has in its second and third dimensions.
constexpr int kMaxHeadsOrSequences = 65535;

// A variant is the scan with so many value dims in a block. All give the same bits.
std::vector<std::string> variant_names();

// With no name, it takes the first variant. Throws std::runtime_error for a name that
// it does not know. Sets params.terms itself.
void launch_prefill(Params params, const std::optional<std::string>& variant_name,
                    const ScratchAllocator& allocate, const arch::Stream& stream);

}  // namespace longtail::gated_delta
