/* The main thread leaves with 0. Another thread then ends the process with 3. */
#include <pthread.h>
#include <stdlib.h>

static pthread_t main_thread;

static void *fail(void *unused) {
    pthread_join(main_thread, NULL);
    exit(3);
}

int main(void) {
    pthread_t other;
    main_thread = pthread_self();
    pthread_create(&other, NULL, fail, NULL);
    pthread_exit(NULL);
}
