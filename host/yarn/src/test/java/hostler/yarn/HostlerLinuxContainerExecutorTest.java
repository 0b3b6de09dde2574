package hostler.yarn;

import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.Collections;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.junit.jupiter.api.Test;

final class HostlerLinuxContainerExecutorTest {
  private final Configuration conf = new Configuration();

  private boolean needsNoLease(String runtime) {
    return HostlerLinuxContainerExecutor.hasImage(
        conf, Collections.singletonMap("YARN_CONTAINER_RUNTIME_TYPE", runtime));
  }

  @Test
  void askingForDockerSparesTheLeaseOnlyIfDockerWillRunIt() {
    assertFalse(needsNoLease("docker"));
    conf.set(YarnConfiguration.LINUX_CONTAINER_RUNTIME_ALLOWED_RUNTIMES, "default, DOCKER");
    assertTrue(needsNoLease("docker"));
    assertFalse(needsNoLease("runc"));
    assertFalse(needsNoLease("default"));
    conf.set(YarnConfiguration.YARN_CONTAINER_SANDBOX, "permissive");
    assertFalse(needsNoLease("docker"));
  }
}
