package hostler.yarn;

import java.util.Collections;
import java.util.List;
import java.util.Map;

/** What {@code GET /v1/yarn/offer} answers. A new one offers nothing. */
final class Offer {
  public Map<String, Long> resources = Collections.emptyMap();
  public Map<String, Long> containers = Collections.emptyMap();
  public List<String> nodes = Collections.emptyList();
}
