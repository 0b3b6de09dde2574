package hostler.yarn;

import java.io.File;
import java.io.IOException;
import java.util.Collections;
import java.util.Map;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.util.Shell.CommandExecutor;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.exceptions.ConfigurationException;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.DefaultContainerExecutor;
import org.apache.hadoop.yarn.server.nodemanager.executor.ContainerStartContext;

/** Hadoop's DefaultContainerExecutor, with each container in a lease. */
public final class HostlerDefaultContainerExecutor extends DefaultContainerExecutor {
  private Adapter adapter;

  @Override
  public void init(Context context) throws IOException {
    super.init(context);
    adapter = new Adapter(context);
  }

  @Override
  public void start() {
    super.start();
    adapter.rounds.start();
  }

  @Override
  public void stop() {
    adapter.rounds.stop();
    super.stop();
  }

  /** A relaunch comes here too. */
  @Override
  public int launchContainer(ContainerStartContext start)
      throws IOException, ConfigurationException {
    adapter.prepare(start);
    return super.launchContainer(start);
  }

  /**
   * Hadoop would start its own wrapper scripts with the user's variables, so that LD_PRELOAD or
   * BASH_ENV ran outside the lease. The launch script sets them all again.
   */
  @Override
  protected CommandExecutor buildCommandExecutor(
      String wrapper,
      String container,
      String user,
      Path pidFile,
      Resource resource,
      File folder,
      Map<String, String> environment,
      String[] numa) {
    return super.buildCommandExecutor(
        wrapper, container, user, pidFile, resource, folder, Collections.emptyMap(), numa);
  }
}
