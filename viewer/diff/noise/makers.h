// Tells from names what kind of operation made a tensor.
#pragma once

#include <initializer_list>

#include "viewer/model/assembly.h"

namespace rankscope::analysis {

// Hooks name a tensor after the module that gets it, but it comes out of another's code: this
// operation. Null for other recordings, and for the gradient of a weight.
const Record* hooked_maker(const WholeTensor& tensor);

// Whether its operation, or the last part of that operation's site, has one of these lower-case
// marks in its name.
bool is_named(const WholeTensor& tensor, std::initializer_list<const char*> marks);

bool holds_softmax(const WholeTensor& tensor);
bool holds_attention(const WholeTensor& tensor);
bool may_hold_key_bias(const WholeTensor& weight);

}  // namespace rankscope::analysis
