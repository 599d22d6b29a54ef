/* Stands in for llama-server.exe under wine. It listens on its --port, and passes each connection
   on to a native server on the port in RELAY_TO. Without that, it fails as a server would. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <winsock2.h>

static struct sockaddr_in loopback(const char* port) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(port))};
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return address;
}

static DWORD WINAPI pass_on(void* accepted) {
  SOCKET ends[2] = {(SOCKET)accepted, socket(AF_INET, SOCK_STREAM, 0)};
  struct sockaddr_in server = loopback(getenv("RELAY_TO"));
  for (int open = connect(ends[1], (struct sockaddr*)&server, sizeof server) == 0; open;) {
    fd_set ready = {2, {ends[0], ends[1]}};
    select(0, &ready, NULL, NULL, NULL);
    const int from = FD_ISSET(ends[0], &ready) ? 0 : 1;
    char bytes[4096];
    const int size = recv(ends[from], bytes, sizeof bytes, 0);
    open = size > 0 && send(ends[1 - from], bytes, size, 0) == size;
  }
  closesocket(ends[0]);
  closesocket(ends[1]);
  return 0;
}

int main(int count, char** words) {
  if (getenv("RELAY_TO") == NULL) return fputs("error: the relay has no server\n", stderr), 7;
  WSADATA started;
  WSAStartup(MAKEWORD(2, 2), &started);
  struct sockaddr_in own = {0};
  for (int at = 1; at + 1 < count; ++at) {
    if (strcmp(words[at], "--port") == 0) own = loopback(words[at + 1]);
  }
  const SOCKET listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (struct sockaddr*)&own, sizeof own) != 0 || listen(listener, 16) != 0) return 1;
  for (;;) CloseHandle(CreateThread(NULL, 0, pass_on, (void*)accept(listener, NULL, NULL), 0, NULL));
}
