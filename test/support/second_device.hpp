#pragma once

#include <optional>

namespace support {

/// A device that is not the current one, where there is one.
std::optional<int> other_device();

}  // namespace support
