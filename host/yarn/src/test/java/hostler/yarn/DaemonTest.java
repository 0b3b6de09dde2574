package hostler.yarn;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertThrowsExactly;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.util.Arrays;
import java.util.Collections;
import org.apache.hadoop.conf.Configuration;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** With scripts for the program, to make it end in each way. */
final class DaemonTest {
  @TempDir File folder;
  private final Configuration conf = new Configuration();

  private Daemon running(String line) throws IOException {
    File program = new File(folder, "hostler");
    Files.write(program.toPath(), Arrays.asList("#!/bin/sh", line));
    assertTrue(program.setExecutable(true));
    conf.set(Daemon.PROGRAM, program.getPath());
    return new Daemon(conf);
  }

  @Test
  void aRefusalIsNotTakenForADaemonThatIsDown() throws IOException {
    Daemon refusing = running("echo 'error: too few' >&2; exit 1");
    IOException refusal = assertThrowsExactly(IOException.class, () -> refusing.release(1));
    assertEquals("too few", refusal.getMessage());
    Daemon down = running("exit 69");
    assertThrows(Daemon.Unavailable.class, () -> down.release(1));
  }

  @Test
  void aProgramThatHangsIsEnded() throws IOException {
    conf.set(Daemon.TIMEOUT, "100ms");
    Daemon hanging = running("exec sleep 600");
    String why = assertThrows(Daemon.Unavailable.class, () -> hanging.release(1)).getMessage();
    assertTrue(why.contains("hostler.sock does not answer"), why);
  }

  @Test
  void aRelativeProgramIsRefused() {
    conf.set(Daemon.PROGRAM, "hostler");
    assertThrows(IOException.class, () -> new Daemon(conf));
  }

  @Test
  void theLastOfferStandsForAWhileWhenTheDaemonIsDown() throws IOException {
    String offer = "{'resources': {'a': 6}, 'containers': {'c': 1}, 'nodes': ['n'], 'new': 1}";
    Daemon daemon = running("echo '" + offer.replace('\'', '"') + "'");
    Rounds rounds = new Rounds(null, daemon, new Capacity(conf, 1000));
    assertEquals(Collections.singletonMap("c", 1L), rounds.ask(0).containers);
    running("exit 69");
    Offer soon = rounds.ask(59_999);
    assertEquals(Collections.singletonMap("a", 6L), soon.resources);
    assertEquals(Collections.emptyMap(), soon.containers);
    assertEquals(Collections.emptyMap(), rounds.ask(60_000).resources);
    assertEquals(Collections.singletonList("n"), rounds.nodes());
  }
}
