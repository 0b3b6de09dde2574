package hostler.yarn;

import java.io.IOException;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hdfs.protocol.datatransfer.IOStreamPair;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.ConfigurationException;
import org.apache.hadoop.yarn.server.nodemanager.Context;
import org.apache.hadoop.yarn.server.nodemanager.LinuxContainerExecutor;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.container.Container;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.runtime.DockerLinuxContainerRuntime;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.linux.runtime.OCIContainerRuntime;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.runtime.ContainerExecutionException;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.runtime.ContainerRuntimeConstants;
import org.apache.hadoop.yarn.server.nodemanager.executor.ContainerExecContext;
import org.apache.hadoop.yarn.server.nodemanager.executor.ContainerStartContext;

/** Hadoop's LinuxContainerExecutor, with each container in a lease. */
public final class HostlerLinuxContainerExecutor extends LinuxContainerExecutor {
  private Adapter adapter;

  @Override
  public void init(Context context) throws IOException {
    adapter = new Adapter(context);
    super.init(context);
    // Only now, because YARN has just asked each plugin for a handler of its devices cgroup.
    DockerDevices.install(context, container -> !adapter.wanted(container).isEmpty());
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

  @Override
  public int launchContainer(ContainerStartContext start)
      throws IOException, ConfigurationException {
    prepare(start);
    return super.launchContainer(start);
  }

  @Override
  public int relaunchContainer(ContainerStartContext start)
      throws IOException, ConfigurationException {
    prepare(start);
    return super.relaunchContainer(start);
  }

  /** The shell of {@code yarn container -shell} is the NodeManager's child, not the container's. */
  @Override
  public IOStreamPair execContainer(ContainerExecContext exec) throws ContainerExecutionException {
    if (!hasImage(exec.getContainer())) {
      throw new ContainerExecutionException(
          "Hostler opens no shell in a container, since it would be outside the container's lease");
    }
    return super.execContainer(exec);
  }

  private void prepare(ContainerStartContext start) throws IOException {
    Container container = start.getContainer();
    Map<String, String> environment = container.getLaunchContext().getEnvironment();
    if (!hasImage(container)) {
      adapter.prepare(start);
    } else if (adapter.wanted(container).isEmpty()) {
      // Its runtime's own filter denies it every device.
      return;
    } else if (DockerLinuxContainerRuntime.isDockerContainerRequested(getConf(), environment)) {
      adapter.prepareForDocker(start);
    } else {
      throw new IOException(
          "Hostler cannot start "
              + container.getContainerId()
              + ": it gives no devices to YARN's runC runtime; use Docker or the default runtime");
    }
  }

  private boolean hasImage(Container container) {
    return hasImage(getConf(), container.getLaunchContext().getEnvironment());
  }

  /**
   * Whether Docker or runC is sure to run it, behind a device filter of their own. Asking is not
   * enough: the Java sandbox or a site's own runtime may take it, and run it on the host.
   */
  static boolean hasImage(Configuration conf, Map<String, String> environment) {
    String sandbox =
        conf.get(
            YarnConfiguration.YARN_CONTAINER_SANDBOX,
            YarnConfiguration.DEFAULT_YARN_CONTAINER_SANDBOX);
    String asked =
        environment.getOrDefault(
            ContainerRuntimeConstants.ENV_CONTAINER_TYPE,
            conf.get(YarnConfiguration.LINUX_CONTAINER_RUNTIME_TYPE));
    return sandbox.equals("disabled")
        && OCIContainerRuntime.isOCICompliantContainerRequested(conf, environment)
        && conf
            .getTrimmedStringCollection(YarnConfiguration.LINUX_CONTAINER_RUNTIME_ALLOWED_RUNTIMES)
            .stream()
            .anyMatch(allowed -> allowed.equalsIgnoreCase(asked));
  }
}
