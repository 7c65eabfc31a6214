#include "ferry/system.h"

#include "core/text.h"

namespace ferry {

const char* version() { return FERRY_VERSION; }

// Ranks that share a card wait for one another, so each must leave SMs for the rest.
int most_sms(int card_sms, int ranks_on_card) {
  const double share = greater(1, card_sms / greater(1, ranks_on_card));
  return static_cast<int>(lesser(share, env_number("FERRY_MAX_SMS", 1).value_or(share)));
}

}  // namespace ferry
