package hostler.yarn;

import static org.junit.jupiter.api.Assertions.assertDoesNotThrow;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.NodeManager;
import org.apache.hadoop.yarn.server.nodemanager.NodeStatusUpdater;
import org.junit.jupiter.api.Test;

final class AdapterTest {
  private static void refuses(String key, String value) {
    Configuration conf = new Configuration();
    conf.set(key, value);
    Context context = new NodeManager.NMContext(null, null, null, null, null, false, conf);
    String why = assertThrows(IOException.class, () -> new Adapter(context)).getMessage();
    assertTrue(why.contains(key), why);
  }

  @Test
  void theNodeManagerDoesNotStartWithItsOwnPluginsToo() {
    refuses(YarnConfiguration.NM_RESOURCE_PLUGINS, "yarn.io/gpu");
    refuses(YarnConfiguration.NM_PLUGGABLE_DEVICE_FRAMEWORK_ENABLED, "true");
  }

  @Test
  void norWithSettingsThatMakeNoSense() {
    refuses(Daemon.SOCKET, "hostler.sock");
    refuses(Daemon.TIMEOUT, "0s");
    refuses(Daemon.TIMEOUT, "1.5s");
    refuses(Daemon.WITHDRAW_AFTER, "1 minute");
  }

  @Test
  void theRoundsOutliveAnError() {
    Context starved =
        new NodeManager.NMContext(null, null, null, null, null, false, new Configuration()) {
          @Override
          public NodeStatusUpdater getNodeStatusUpdater() {
            throw new InternalError("unable to create a thread");
          }
        };
    assertDoesNotThrow(new Rounds(starved, null, null)::round);
  }
}
