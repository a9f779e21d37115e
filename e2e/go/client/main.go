// Uses a cluster as a controller does, with client-go's defaults: a writer, an informer and a leader
// election. It prints "ready", runs until its standard input ends, and prints what it saw as JSON.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"sync"
	"time"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

const (
	namespace = "kube-public"
	name      = "client-go"
	pause     = 50 * time.Millisecond
)

type tally struct {
	mutex        sync.Mutex
	Writes       int      `json:"writes"`
	WriteErrors  []string `json:"writeErrors"`
	WatchErrors  []string `json:"watchErrors"`
	MissedEvents int      `json:"missedEvents"`
	LeaseErrors  []string `json:"leaseErrors"`
	LeaseLost    bool     `json:"leaseLost"`
	StaleObjects int      `json:"staleObjects"`
}

func (seen *tally) note(errors *[]string, err error) {
	if err != nil {
		log.Print(err)
		seen.mutex.Lock()
		defer seen.mutex.Unlock()
		*errors = append(*errors, err.Error())
	}
}

// The leader election retries by itself, and only its lock sees the failures.
type observedLock struct {
	resourcelock.Interface
	seen *tally
}

func (lock observedLock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := lock.Interface.Get(ctx)
	if !apierrors.IsNotFound(err) {
		lock.seen.note(&lock.seen.LeaseErrors, err)
	}
	return record, raw, err
}

func (lock observedLock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	err := lock.Interface.Update(ctx, record)
	lock.seen.note(&lock.seen.LeaseErrors, err)
	return err
}

// Returns once it leads. The times are kube-controller-manager's.
func lead(leases coordinationclient.LeasesGetter, seen *tally) {
	lock := &resourcelock.LeaseLock{
		LeaseMeta:  meta.ObjectMeta{Namespace: namespace, Name: name},
		Client:     leases,
		LockConfig: resourcelock.ResourceLockConfig{Identity: name},
	}
	leads := make(chan struct{})
	go leaderelection.RunOrDie(context.Background(), leaderelection.LeaderElectionConfig{
		Lock:          observedLock{lock, seen},
		LeaseDuration: 15 * time.Second,
		RenewDeadline: 10 * time.Second,
		RetryPeriod:   2 * time.Second,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(context.Context) { close(leads) },
			OnStoppedLeading: func() {
				seen.mutex.Lock()
				defer seen.mutex.Unlock()
				seen.LeaseLost = true
			},
		},
	})
	<-leads
}

func inform(client *coreclient.CoreV1Client, seen *tally) cache.Store {
	source := cache.NewListWatchFromClient(client.RESTClient(), "configmaps", namespace, fields.Everything())
	informer := cache.NewSharedInformer(source, &core.ConfigMap{}, 0)
	check(informer.SetWatchErrorHandler(func(_ *cache.Reflector, err error) { seen.note(&seen.WatchErrors, err) }))
	go informer.Run(wait.NeverStop)
	cache.WaitForCacheSync(wait.NeverStop, informer.HasSynced)
	return informer.GetStore()
}

// Gives the keys of the ConfigMaps that it created.
func write(ctx context.Context, configMaps coreclient.ConfigMapInterface, seen *tally) (written []string) {
	for number := 0; ctx.Err() == nil; number++ {
		object := &core.ConfigMap{ObjectMeta: meta.ObjectMeta{Name: fmt.Sprintf("%s-%d", name, number)}}
		limited, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		_, err := configMaps.Create(limited, object, meta.CreateOptions{})
		cancel()
		seen.note(&seen.WriteErrors, err)
		if err == nil {
			written = append(written, namespace+"/"+object.Name)
		}
		time.Sleep(pause)
	}
	return written
}

func missing(store cache.Store, keys []string) (count int) {
	for _, key := range keys {
		if _, exists, _ := store.GetByKey(key); !exists {
			count++
		}
	}
	return count
}

// Counts the objects that the informer and the API server do not both have, in the same version.
func stale(store cache.Store, configMaps coreclient.ConfigMapInterface) int {
	list, err := configMaps.List(context.Background(), meta.ListOptions{})
	if err != nil {
		return math.MaxInt32
	}
	same := 0
	for _, stored := range list.Items {
		cached, exists, _ := store.Get(&stored)
		if exists && cached.(*core.ConfigMap).ResourceVersion == stored.ResourceVersion {
			same++
		}
	}
	return len(list.Items) + len(store.ListKeys()) - 2*same
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	config, err := clientcmd.BuildConfigFromFlags("", os.Args[1])
	check(err)
	config.QPS = -1
	client := coreclient.NewForConfigOrDie(config)
	seen := &tally{WriteErrors: []string{}, WatchErrors: []string{}, LeaseErrors: []string{}}
	lead(coordinationclient.NewForConfigOrDie(config), seen)
	store := inform(client, seen)
	fmt.Println("ready")

	ctx, stop := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	written := write(ctx, client.ConfigMaps(namespace), seen)
	differences := stale(store, client.ConfigMaps(namespace))
	for deadline := time.Now().Add(90 * time.Second); differences > 0 && time.Now().Before(deadline); {
		time.Sleep(pause)
		differences = stale(store, client.ConfigMaps(namespace))
	}
	seen.mutex.Lock()
	seen.StaleObjects = differences
	seen.Writes, seen.MissedEvents = len(written), missing(store, written)
	check(json.NewEncoder(os.Stdout).Encode(seen))
}
